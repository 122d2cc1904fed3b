"""Repeats on one skin: a remesh, a scan or a generated model, where no two copies share their faces."""
