"""One suite on several machines: which runs each test, and how their recordings become one."""
