"""What plugs WeightSync into trainers and engines. Importing a module here imports none of them."""
