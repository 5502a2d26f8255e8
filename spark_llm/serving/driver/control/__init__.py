"""The driver's side of the control plane. `ControlPlane` is how the rest of the driver reaches the supervisors."""
