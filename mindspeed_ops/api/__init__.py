"""Re-exports under the paths that MindSpeed, FSDPTurbo and verl code imports from."""
