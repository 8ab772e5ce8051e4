"""What the trials say about each cell, and which to run next. Nothing here trains or stores."""
