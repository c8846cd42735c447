"""Using a trained model: its file, the predictor, and export."""
