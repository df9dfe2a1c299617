"""What a job needs on a worker: set-up steps, frameworks, requirements and images."""
