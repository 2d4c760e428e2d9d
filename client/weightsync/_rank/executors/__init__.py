"""How a rank carries out its agent's lists: in the rank library, or with torch's copies."""
