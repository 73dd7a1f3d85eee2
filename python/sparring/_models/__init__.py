"""Calls that change whole models."""
