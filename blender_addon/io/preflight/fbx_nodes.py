"""Translation of a distant FBX hierarchy to the origin, in double precision, before an importer rounds it."""

from array import array

import numpy as np

from progrip_core.geometry.arrays import FloatArray
from progrip_core.geometry.transforms import make_affine

from ...bpy_utils.compat import has_native_fbx_importer
from ..fbx_document import FbxElement, find_elements, get_properties, set_property
from ..georeference import TransformNode, compute_node_shifts

_METERS_PER_CENTIMETER = 0.01
_DEFAULT_AXES = {b"CoordAxis": 0, b"FrontAxis": 2, b"UpAxis": 1}  # The file's axes along Blender's X, Y and Z.
_ROTATION_ORDERS = ("XYZ", "XZY", "YZX", "YXZ", "ZXY", "ZYX", "XYZ")  # by the value of RotationOrder
_TRANSLATION_HEADER = (b"Lcl Translation", b"Lcl Translation", b"", b"A")
_OFFSET_HEADER = (b"RotationOffset", b"Vector3D", b"Vector", b"")
# The paths of the world matrices of skins at binding time.
_BIND_MATRIX_PATHS = (
    (b"Deformer", b"TransformLink"),
    (b"Deformer", b"TransformAssociateModel"),
    (b"Pose", b"PoseNode", b"Matrix"),
)


def recenter_models(root: FbxElement) -> FloatArray:
    """Move the models to the origin if they are distant. Return the (3,) offset in Blender's axes, or zero."""
    connections = [link for table in find_elements(root, b"Connections") for link in table.elems]
    models = {model.props[0]: model for model in find_elements(root, b"Objects", b"Model")}
    animated_ids = {link.props[2] for link in connections if link.props[0] == b"OP"}
    animated_ids |= {model.props[0] for model in find_elements(root, b"Takes", b"Take", b"Model")}  # FBX 6
    parent_ids = {
        link.props[1]: link.props[2] for link in connections if link.props[0] == b"OO" and link.props[2] in models
    }
    children: dict[object, list[FbxElement]] = {}
    for model_id, model in models.items():
        children.setdefault(parent_ids.get(model_id), []).append(model)

    to_blender = _compute_axis_conversion(root)
    nodes = [TransformNode(None, make_affine(to_blender, np.zeros(3)), has_mesh=False, is_static_group=True)]
    queue = [(model, 0, np.zeros(3)) for model in children.get(None, [])]
    for model, parent_index, parent_pivot in queue:
        # The native importer puts each object's origin at its rotation pivot.
        pivot = _get_vector(model, b"RotationPivot") * has_native_fbx_importer()
        matrix = _translate(-parent_pivot) @ _compute_local_matrix(model) @ _translate(pivot)
        is_static_group = model.props[-1] == b"Null" and model.props[0] not in animated_ids
        queue += [(child, len(nodes), pivot) for child in children.get(model.props[0], [])]
        nodes.append(TransformNode(parent_index, matrix, model.props[-1] == b"Mesh", is_static_group))

    origin, shifts = compute_node_shifts(nodes)
    for node_index, shift in shifts.items():
        model = queue[node_index - 1][0]
        # The rotation offset is a second translation, which keyframes do not replace.
        header = _OFFSET_HEADER if model.props[0] in animated_ids else _TRANSLATION_HEADER
        set_property(model, header, "DDD", *(_get_vector(model, header[0]) + shift).tolist())
    for path in _BIND_MATRIX_PATHS if shifts else ():
        for element in find_elements(root, b"Objects", *path):
            _translate_matrix_element(element, -np.linalg.solve(to_blender, origin))
    return origin


def _compute_axis_conversion(root: FbxElement) -> FloatArray:
    """Return the (3, 3) matrix from the file's axes and units to Blender's."""
    tables = [*find_elements(root, b"GlobalSettings"), *find_elements(root, b"Objects", b"GlobalSettings")]
    settings = {name: entry.props[-1] for table in tables for name, entry in get_properties(table).items()}
    axes = np.eye(3).take([settings.get(name, axis) for name, axis in _DEFAULT_AXES.items()], axis=0, mode="clip")
    signs = np.array([settings.get(name + b"Sign", 1) for name in _DEFAULT_AXES]) * (1, -1, 1)  # Blender's front is -Y.
    return signs[:, None] * axes * settings.get(b"UnitScaleFactor", 1) * _METERS_PER_CENTIMETER


def _compute_local_matrix(model: FbxElement) -> FloatArray:
    """Return the (4, 4) matrix to the parent's space, as the FBX SDK defines it."""
    order = get_properties(model).get(b"RotationOrder")
    rotation = (
        _rotate(_get_vector(model, b"PreRotation"))
        @ _rotate(_get_vector(model, b"Lcl Rotation"), _ROTATION_ORDERS[order.props[-1] if order else 0])
        @ _rotate(_get_vector(model, b"PostRotation")).T
    )
    rotation_pivot = _get_vector(model, b"RotationPivot")
    scaling_pivot = _get_vector(model, b"ScalingPivot")
    return (
        _translate(_get_vector(model, b"Lcl Translation") + _get_vector(model, b"RotationOffset") + rotation_pivot)
        @ rotation
        @ _translate(_get_vector(model, b"ScalingOffset") + scaling_pivot - rotation_pivot)
        @ np.diag([*_get_vector(model, b"Lcl Scaling", default=1), 1])
        @ _translate(-scaling_pivot)
    )


def _get_vector(model: FbxElement, name: bytes, default: float = 0) -> FloatArray:
    entry = get_properties(model).get(name)
    return np.array(entry.props[-3:] if entry else [default] * 3, np.float64)


def _translate(offset: FloatArray) -> FloatArray:
    return make_affine(np.eye(3), offset)


def _rotate(degrees: FloatArray, order: str = "XYZ") -> FloatArray:
    """Return the (4, 4) matrix of (3,) Euler angles, in float64, which `mathutils` lacks."""
    matrix = np.eye(4)
    for axis in map("XYZ".index, order):
        plane = [(axis + 1) % 3, (axis + 2) % 3]
        cosine, sine = np.cos(np.radians(degrees[axis])), np.sin(np.radians(degrees[axis]))
        matrix[plane] = np.array([[cosine, -sine], [sine, cosine]]) @ matrix[plane]
    return matrix


def _translate_matrix_element(element: FbxElement, offset: FloatArray) -> None:
    """Add a (3,) `offset` to a column-major matrix, which is an array, the text of one, or 16 numbers."""
    is_text = isinstance(element.props[0], bytes)
    values = element.props[0].partition(b":")[2].rstrip(b"}").split(b",") if is_text else np.ravel(element.props)
    numbers = (np.array(list(map(float, values))) + np.r_[np.zeros(12), offset, 0]).tolist()
    if is_text:
        element.props[0] = b"*16 {\na: %s\n}" % b",".join(b"%r" % number for number in numbers)
    elif len(element.props) == 1:
        element.props[0] = array("d", numbers)
    else:
        element.props[:] = numbers
        element.props_type[:] = b"D" * len(numbers)
