"""What a template is written against, and how one becomes a kernel."""
