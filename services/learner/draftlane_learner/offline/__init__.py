"""`draftlane train-head`, once the target has written its replies."""
