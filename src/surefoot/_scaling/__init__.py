"""One job on several devices, and rows beyond a device's memory."""
