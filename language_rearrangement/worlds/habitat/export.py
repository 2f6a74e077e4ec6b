"""Writes apartments as a Habitat scene dataset, with ReplicaCAD's layout and names."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from language_rearrangement.apartments import Apartment, floor
from language_rearrangement.apartments.furniture import PIECES
from language_rearrangement.catalogue import CATEGORY_OF_ASSET, DRAWER_MARKER_OF, MARKER_MOUNTS, PLACE_IDS
from language_rearrangement.geometry import Box, Pose
from language_rearrangement.worlds.builtin import furniture
from language_rearrangement.worlds.builtin.objects import object_model
from language_rearrangement.worlds.builtin.shapes import Model, slab
from language_rearrangement.worlds.habitat import installation, urdf
from language_rearrangement.worlds.habitat.meshes import to_glb
from llarp_base.errors import InputError
from llarp_base.storage import make_folder, write_atomically

FORMAT_VERSION = 1

File = tuple[str, bytes | str | dict[str, Any]]

_CAD = "replica_cad"
_TEMPLATES = {
    "kitchen": "kitchen_counter",
    "fridge": "fridge",
    "black table": "frl_apartment_table_01",
    "brown table": "frl_apartment_table_02",
    "TV stand": "frl_apartment_tvstand",
    "sofa": "frl_apartment_sofa",
    "chair": "frl_apartment_chair_01",
}
_JOINTED = {"kitchen": urdf.kitchen_links, "fridge": urdf.fridge_links}
_LIGHTS = ((-1, -0.6, 0), 0.85), ((1, -0.6, 0), 0.7), ((0, -0.4, -1), 0.75), ((0, 1, 1), 1.0)
_SPECK = [slab(0, (0, 0.01), (-0.03, -0.02), (0, 0.01))]
"""Every object needs something to draw. This lies inside the floor."""
_NAVMESH_CLEARANCE = 0.32
"""Fetch's radius, plus what Habitat's navmesh loses to its cells."""


def export_apartments(apartments: Mapping[str, Apartment], folder: Path) -> None:
    """Adds to an earlier export in `folder`, but never to anything else."""
    # Episode files lie in datasets/, where nothing is exported to.
    has_others = any(path.name != "datasets" for path in folder.glob("*"))
    if has_others and not (folder / installation.STAND_IN_MARK).exists():
        raise InputError(f"{folder} holds other files, which stand-ins might replace. Choose a new folder.")
    contents = [*_shared_files()]
    for scene, apartment in apartments.items():
        contents += _scene_files(installation.scene_name(scene), apartment)
    for name, content in contents:
        make_folder((folder / name).parent)
        write_atomically(
            folder / name, json.dumps(content, indent=1) if isinstance(content, dict) else content
        )


def _shared_files() -> Iterator[File]:
    yield installation.STAND_IN_MARK, {"format_version": FORMAT_VERSION}
    yield "default.physics_config.json", {"physics_simulator": "bullet"}
    # Nothing here uses image-based light. Without a map to prepare, Habitat starts seconds sooner.
    yield "default.pbr_config.json", {"enable_ibl": False, "ibl_envmap_filename": "none.hdr"}
    folders = {
        "stages": "configs/stages",
        "objects": "configs/objects",
        "articulated_objects": "urdf/*",
        "light_setups": "configs/lighting",
        "scene_instances": "configs/scenes",
    }
    yield installation.DATASET, {kind: {"paths": {".json": [path]}} for kind, path in folders.items()}
    sun = {"type": "directional", "color": [1, 1, 1], "position_model": "global"}
    lights = {str(i): sun | {"direction": d, "intensity": power} for i, (d, power) in enumerate(_LIGHTS)}
    yield f"{_CAD}/configs/lighting/daylight.lighting_config.json", {"lights": lights}

    for asset in CATEGORY_OF_ASSET:
        folder = f"{_CAD}/configs/objects" if asset.startswith("frl_") else installation.YCB
        yield from _rigid_files(folder, asset, object_model(asset))
    for piece, template in _TEMPLATES.items():
        unseen = _keep_out_name(piece)
        yield f"{_CAD}/configs/objects/{unseen}_block.glb", to_glb(_keep_out(piece))
        yield from _rigid_files(
            f"{_CAD}/configs/objects", unseen, _SPECK, collision_asset=f"{unseen}_block.glb"
        )
        if piece in _JOINTED:
            yield from _jointed_files(piece, template)
        else:
            receptacles = {PLACE_IDS[p]: _receptacle(box) for p, box in PIECES[piece].receptacles.items()}
            yield from _rigid_files(
                f"{_CAD}/configs/objects", template, furniture.PIECE_MODELS[piece], user_defined=receptacles
            )
    yield from _urdf_files(installation.ROBOT, urdf.robot_links())
    yield from _urdf_files(installation.SUCTION_ROBOT, urdf.robot_links(suction=True))


def _rigid_files(folder: str, name: str, model: Model, **extras: Any) -> Iterator[File]:
    yield f"{folder}/{name}.glb", to_glb(model)
    config = {"render_asset": f"{name}.glb", "COM": [0, 0, 0], "shader_type": "phong", **extras}
    yield f"{folder}/{name}.object_config.json", config


def _jointed_files(piece: str, template: str) -> Iterator[File]:
    links = {link.name: link for link in _JOINTED[piece]()}
    receptacles = {}
    for place, box in PIECES[piece].receptacles.items():
        link = links[MARKER_MOUNTS[DRAWER_MARKER_OF[place]]["link"] if place in DRAWER_MARKER_OF else "body"]
        position = [value - origin for value, origin in zip(box.centre, link.origin, strict=True)]
        receptacles[PLACE_IDS[place]] = _receptacle(box) | {"position": position, "parent_link": link.name}
    stem = f"{_CAD}/urdf/{template}/{template}"
    yield from _urdf_files(f"{stem}.urdf", list(links.values()))
    yield f"{stem}.ao_config.json", {"urdf_filepath": f"{template}.urdf", "user_defined": receptacles}


def _urdf_files(path: str, links: list[urdf.Link]) -> Iterator[File]:
    yield path, urdf.to_urdf(Path(path).stem, links)
    yield from ((f"{Path(path).parent}/{link.name}.glb", to_glb(link.model)) for link in links if link.model)


def _receptacle(box: Box) -> dict[str, Any]:
    half_size = box.half_depth, (box.top - box.bottom) / 2, box.half_width
    return {"position": box.centre, "scale": half_size, "up": [0, 1, 0]}


def _scene_files(name: str, apartment: Apartment) -> Iterator[File]:
    stem = f"{_CAD}/configs/stages/{name}"
    yield f"{stem}.glb", to_glb(_shell(apartment))
    stage = {"render_asset": f"{name}.glb", "up": [0, 1, 0], "front": [0, 0, -1], "shader_type": "phong"}
    yield f"{stem}.stage_config.json", stage

    # As in ReplicaCAD there are two chairs, and the later one is the receptacle.
    rigid = [_placed(_spare_chair(apartment)) | {"template_name": _TEMPLATES["chair"]}]
    jointed = []
    for piece, pose in zip(PIECES, apartment.poses, strict=True):
        placed = _placed(pose)
        rigid.append(placed | {"template_name": _keep_out_name(piece)})
        if piece in _JOINTED:
            jointed.append(
                placed | {"template_name": _TEMPLATES[piece], "base_type": "fixed", "fixed_base": True}
            )
        else:
            rigid.append(placed | {"template_name": _TEMPLATES[piece]})
    scene = {
        "stage_instance": {"template_name": f"stages/{name}.stage_config.json"},
        "default_lighting": "lighting/daylight",
        "object_instances": rigid,
        "articulated_object_instances": jointed,
    }
    yield f"{installation.SCENES}/{name}{installation.SCENE_SUFFIX}", scene


def _placed(pose: Pose) -> dict[str, Any]:
    return {
        "motion_type": "STATIC",
        "translation": [pose.x, 0, pose.z],
        "translation_origin": "COM",
        "rotation": [math.cos(pose.yaw / 2), 0, math.sin(pose.yaw / 2), 0],
    }


def _spare_chair(apartment: Apartment) -> Pose:
    """On the free floor that is farthest from wherever the robot goes."""
    standing = floor.geometry_of(apartment).standing
    x, z = max(
        floor.free_spots(apartment).tolist(),
        key=lambda spot: min(math.dist(spot, pose[:2]) for pose in standing),
    )
    return Pose(x, z, 0.0)


def _shell(apartment: Apartment) -> Model:
    """Floor, walls, and the ceiling by which Habitat tells indoors from out."""
    wall, ground = furniture.wall_and_floor_colours(apartment.decor)
    west, east, north, south = apartment.room
    height = furniture.WALL_HEIGHT
    return [
        slab(ground, (west, east), (-0.1, 0), (north, south)),
        slab(0xF0F0EC, (west, east), (height, height + 0.1), (north, south)),
        *(slab(wall, x, (0, height), (north, south)) for x in ((west - 0.1, west), (east, east + 0.1))),
        *(slab(wall, (west, east), (0, height), z) for z in ((north - 0.1, north), (south, south + 0.1))),
    ]


def _keep_out_name(piece: str) -> str:
    return f"keep_out_{list(PIECES).index(piece)}"


def _keep_out(piece: str) -> Model:
    """An unseen block over a piece, which gives the navmesh the built-in robot's clearance.

    It is deeper behind the piece, so that the nearest free floor lies in front.
    """
    footprint = PIECES[piece].footprint
    margin = floor.CLEARANCE - _NAVMESH_CLEARANCE
    depth = footprint.half_depth + margin
    behind = min(0.4, 0.05 + PIECES[piece].detour / 2)
    width = footprint.half_width + margin + (0.15 if piece in ("kitchen", "fridge", "chair") else 0)
    x, z, _ = footprint.pose
    if piece == "fridge":
        # In line with the kitchen's, or the free floor nearest to the handle is off to one side.
        x += PIECES["kitchen"].footprint.floor_point(1, 0)[0] - footprint.half_depth
    return [slab(0, (x - depth - behind, x + depth), (0, 2), (z - width, z + width))]
