"""`rltrain report`: from run folders to a ranked table and a page. Nothing here imports torch."""
