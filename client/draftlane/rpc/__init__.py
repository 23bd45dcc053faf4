"""The gRPC edge. Nothing else in the coordinator imports grpc or the stubs."""
