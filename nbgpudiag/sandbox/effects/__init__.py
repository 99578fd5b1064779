"""Redirects, silences or refuses what a rerun does outside its own objects: files, network, programs, loggers."""
