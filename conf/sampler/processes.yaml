mode: processes
