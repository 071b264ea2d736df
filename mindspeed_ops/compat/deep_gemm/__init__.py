"""What DeepGEMM has besides its operators: settings, scale layouts and helpers for tests."""
