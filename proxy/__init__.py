"""The model API that harnesses call: dialects, rendering, recording, and the engines behind it."""
