"""Decides where each weight lives. Nothing here moves a byte."""
