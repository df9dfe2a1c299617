"""The REST APIs of Google Cloud: typed calls, retries and classes of error."""
