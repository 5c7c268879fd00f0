"""TRANSITION: only so that tests which import it are still collected."""
