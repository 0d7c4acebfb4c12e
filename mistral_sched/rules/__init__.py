"""What becomes of jobs. These functions read and write nothing, so they serve every store."""
