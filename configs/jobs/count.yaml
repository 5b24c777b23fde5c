# Counts and measures objects. This is the default job.
job: count
# Classes that are neither counted nor measured.
ignore_classes: []
