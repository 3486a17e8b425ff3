"""Results for people: a terminal table, a self-contained page, and a picture of a single attack."""
