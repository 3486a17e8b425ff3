"""The only place where truth and reconstruction meet."""
