"""The part of a diagnosis that runs beside the model: replay, tracing and the scan."""
