"""Gets, judges and deletes a slice. It never touches a job."""
