"""`draftlane learner`: its scopes, their samples and versions, and the trials between those."""
