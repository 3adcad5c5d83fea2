"""What people look at: TensorBoard, tables, figures and HTML."""
