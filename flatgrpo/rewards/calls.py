# TRANSITION
Instances = list
