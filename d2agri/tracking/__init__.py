"""Multi-object tracking on a conveyor belt, so that each object in a video is counted once."""
