"""What a prepared function reads and changes besides its inputs."""
