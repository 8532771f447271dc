"""Running a kernel over all the fits of a call: from the host, traced or sharded. And its derivative."""
