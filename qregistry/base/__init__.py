"""What every part uses: errors, arrays, threads, documents and the registry."""
