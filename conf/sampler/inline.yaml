mode: inline
