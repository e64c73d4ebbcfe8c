"""What users' tests call: the pytest plugin, its markers, and `assert_released`."""
