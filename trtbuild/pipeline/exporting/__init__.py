"""The work of the export stage: from a source to one checked fp32 graph for each part."""
