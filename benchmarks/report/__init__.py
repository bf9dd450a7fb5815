"""From the results files to the tables and plots of docs/performance.md. It needs only the standard library."""
