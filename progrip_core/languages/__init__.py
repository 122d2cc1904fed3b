"""The shape languages of PLAD (2D CSG, 3D CSG and ShapeAssembly), and the network that infers their programs."""
