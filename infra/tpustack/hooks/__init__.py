"""The way in to the workers: SSH through Fabric, tunnels, installing the agent, and the agent's client."""
