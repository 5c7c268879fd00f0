"""What we ask of a transformers model: loading it, running its layers, its images, adapters and export."""
