"""The logic of the API replica, independent of HTTP and Ray."""
