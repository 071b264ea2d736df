"""What stands in for other libraries, under their names and signatures."""
