"""Flash attention, dense, packed and paged, and copies of paged caches."""
