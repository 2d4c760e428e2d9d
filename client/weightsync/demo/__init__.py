"""`weightsync demo`: a short, real RL loop. `trainer` and `engine` show how a job uses the API."""
