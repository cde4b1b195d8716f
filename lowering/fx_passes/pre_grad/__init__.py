"""Passes over Dynamo's graph, before AOTAutograd traces it into ATen ops."""
