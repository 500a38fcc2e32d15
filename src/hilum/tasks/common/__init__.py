"""Code that several tasks share.

A task whose inputs are single images subclasses `ImageTargetReader`, `ImagePredictor` and `ImageEvaluator`.
"""
