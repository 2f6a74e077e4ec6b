"""Drives one `RearrangeSim`. Each call says all that it needs, so any worker can take any call."""

from __future__ import annotations

import copy
import math
import mmap
import os
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import habitat
import habitat_sim
import magnum as mn
import numpy as np
from habitat.config import read_write
from habitat.datasets.rearrange.navmesh_utils import get_largest_island_index
from habitat.datasets.rearrange.rearrange_dataset import RearrangeEpisode
from habitat.tasks.rearrange.rearrange_sim import RearrangeSim

_DOOR_SWEEP = 0.45
_NEAR = 0.08
_OUT_OF_SIGHT = mn.Vector3(0, -1000, 0)
_UNSCALED = mn.Vector3(1)
_CAMERA = "head_rgb"
_BACKDROP_BYTES = 128 << 20
_ALL = habitat_sim.gfx.Camera.Flags.FRUSTUM_CULLING
_ONLY_OBJECTS = _ALL | habitat_sim.gfx.Camera.Flags.OBJECTS_ONLY


class _Layer(NamedTuple):
    """Part of a picture, from the bottom row up. Each pixel has one uint32 in either array."""

    colours: Any
    depths: Any

    def over(self, behind: _Layer) -> Any:
        """The RGBA image that drawing it into the other's depth buffer would give."""
        colours = np.where(self.depths < behind.depths, self.colours, behind.colours)
        return colours[::-1, :, None].view(np.uint8)


class _Viewpoint(NamedTuple):
    """The head camera's pose, in the two steps that Habitat composes, so that it rounds alike."""

    agent_rotation: Any
    agent_translation: Any
    head: Any


class _Backdrop(NamedTuple):
    """The scene and the robot's arm from one spot, without the episode's objects."""

    layer: _Layer
    viewpoint: _Viewpoint
    hand: Any


class _Body(NamedTuple):
    node: Any
    lift: Any
    """From its lowest point up to its origin."""


class _Sim(RearrangeSim):  # type: ignore[misc]
    def _recompute_navmesh(self) -> None:
        """habitat-lab v0.3.4 calls this for every scene that it loads, but drawing needs no navmesh."""

    def load_navmesh(self, scene: str) -> None:
        """The scene's own, on which the official episodes were solved. Stand-ins have none."""
        name = os.path.basename(scene).split(".")[0]
        if os.path.exists(shipped := f"data/replica_cad/navmeshes/{name}.navmesh"):
            self.pathfinder.load_nav_mesh(shipped)
        else:
            super()._recompute_navmesh()
        self.pathfinder.seed(0)
        self._largest_indoor_island_idx = get_largest_island_index(self.pathfinder, self, allow_outdoor=False)

    def visual_nodes(self) -> Iterator[Any]:
        """Of all but the stage."""
        for rigid in self.get_rigid_object_manager().get_objects_by_handle_substring().values():
            yield from rigid.visual_scene_nodes
        for jointed in self.get_articulated_object_manager().get_objects_by_handle_substring().values():
            for link in range(-1, jointed.num_links):
                yield from jointed.get_link_visual_nodes(link)


class Simulator:
    def __init__(
        self,
        frames: mmap.mmap,
        *,
        config: str,
        gpu: int,
        stand_ins: bool,
        markers: list[dict[str, Any]],
        receptacles: list[str],
        behind_doors: list[int],
    ) -> None:
        self._frames = frames
        self._config = habitat.get_config(config).habitat.simulator
        with read_write(self._config):
            self._config.habitat_sim_v0.gpu_device_id = gpu
            robot = self._config.agents.main_agent
            if stand_ins and not os.path.exists(robot.articulated_agent_urdf):
                # Exports of the first release have only the robot with a two-fingered hand.
                robot.articulated_agent_type = "FetchRobot"
                robot.articulated_agent_urdf = "data/robots/hab_fetch/robots/hab_fetch.urdf"
        self._stand_ins = stand_ins
        self._markers = markers
        self._receptacles = receptacles
        self._behind_doors = behind_doors
        self._sim: Any = None
        self._scene = ""
        self._loads = 0
        self._bodies: dict[tuple[str, int], _Body] = {}
        """The objects that this scene has held so far, by asset and number. Unused ones lie out of sight."""
        self._shown: set[tuple[str, int]] = set()
        self._backdrops: OrderedDict[tuple[Any, ...], _Backdrop] = OrderedDict()
        """The most recently used is last."""
        # On a GPU, a second read-back may cost more than it saves. Ambient occlusion needs the whole picture.
        self._keeps_backdrops = gpu < 0 and not self._config.habitat_sim_v0.get("enable_hbao")

    def status(self) -> tuple[str, int]:
        """The scene that it is in, and how many it has loaded."""
        return self._scene, self._loads

    def survey(self, scene: str, starts: int) -> dict[str, Any]:
        """The scene's geometry with its doors shut, and so many random free spots."""
        self.enter(scene)
        sim = self._sim
        self._pose(0, 0, 0, 0, [0.0] * len(self._markers))
        sim.load_navmesh(scene)
        found = [self._receptacle(name) for name in self._receptacles]
        markers = [sim.get_marker(marker["id"]) for marker in self._markers]
        centres = [marker.get_current_position() for marker in markers]
        centres += [transform.transform_point(bounds.center()) for bounds, transform in found]
        standing = [self._standing(np.array(c), i in self._behind_doors) for i, c in enumerate(centres)]
        free = [
            sim.pathfinder.get_random_navigable_point(island_index=sim.largest_island_idx)
            for _ in range(starts)
        ]
        surfaces = [_upright_box(*receptacle) for receptacle in found]
        survey = {
            "surfaces": surfaces,
            "rests": [self._solid_near(x, bottom, z) for x, z, *_, bottom, _ in surfaces],
            "corners": [[t.transform_point(b.min), t.transform_point(b.max)] for b, t in found],
            "fridge": _extent(markers[-1].ao_parent),
            "centres": centres,
            "standing": standing,
            "starts": free,
            "gripper": sim.articulated_agent.ee_transform().translation,
        }
        self._pose(0, 0, 0, 0, [_DOOR_SWEEP])
        travel = (markers[0].get_current_position() - centres[0])[[0, 2]]
        survey["slide"] = travel / np.linalg.norm(travel)
        # Rounding takes out float32 noise, which could leave an object a hair under its surface.
        return {key: np.array(value, float).round(4).tolist() for key, value in survey.items()}

    def draw(
        self,
        scene: str,
        base: list[float],
        joints: list[float],
        objects: list[list[Any]],
        recurs: bool,
        size: int,
        at: int,
    ) -> None:
        """Write a frame into the shared memory, from the byte `at`.

        `base` is the robot's (x, y, z, yaw). An object is (asset, position, quaternion, support): it is
        `held`, it is `standing` on its position, or its origin is exactly there. Where the view `recurs`,
        only the objects are drawn again, which gives the same pixels.
        """
        if recurs and self._keeps_backdrops:
            backdrop = self._backdrop(scene, base, joints, size)
            # All scenes light the objects alike, so whichever is loaded will do.
            self._arrange(objects, backdrop.hand)
            image = self._layer(backdrop.viewpoint, size, _ONLY_OBJECTS).over(backdrop.layer)
        else:
            self.enter(scene)
            self._pose(*base, joints)  # type: ignore[call-arg,arg-type]
            self._arrange(objects, self._sim.articulated_agent.ee_transform())
            image = self._whole_image(size)
        if len(self._frames) < at + 3 * size * size:
            self._frames.resize(self._frames.size())
        frame: Any = np.ndarray((size, size, 3), np.uint8, self._frames, at)
        # NumPy copies long strided rows several times faster than runs of three bytes.
        for channel in range(3):
            frame[..., channel] = image[..., channel]

    def enter(self, scene: str) -> None:
        if scene == self._scene:
            return
        if self._sim is None:
            with read_write(self._config):
                self._config.scene = scene
            self._sim = _Sim(self._config)
        empty = RearrangeEpisode(
            episode_id="0",
            scene_id=scene,
            start_position=[0, 0, 0],
            start_rotation=[0, 0, 0, 1],
            info={"object_labels": {}},
            rigid_objs=[],
            ao_states={},
            targets={},
            markers=[{"name": m["id"], "type": "articulated_object", "params": m} for m in self._markers],
            name_to_receptacle={},
        )
        self._bodies = {}
        self._shown = set()
        self._sim.reconfigure(self._config, empty)
        if self._stand_ins:
            # Objects added after the scene would keep Habitat's default lights.
            self._sim.set_light_setup(self._sim.get_current_light_setup())
        # Habitat counts furniture and the robot as objects, and `_ONLY_OBJECTS` is to leave them out.
        for node in self._sim.visual_nodes():
            node.type = habitat_sim.scene.SceneNodeType.EMPTY
        self._scene = scene
        self._loads += 1

    def _backdrop(self, scene: str, base: list[float], joints: list[float], size: int) -> _Backdrop:
        key = scene, *base, *joints, size
        if key not in self._backdrops:
            self.enter(scene)
            self._pose(*base, joints)  # type: ignore[call-arg,arg-type]
            hand = self._sim.articulated_agent.ee_transform()
            self._arrange([], hand)
            viewpoint = self._viewpoint()
            self._backdrops[key] = _Backdrop(self._layer(viewpoint, size, _ALL), viewpoint, hand)
        self._backdrops.move_to_end(key)
        backdrop = self._backdrops[key]
        while len(self._backdrops) * 2 * backdrop.layer.depths.nbytes > _BACKDROP_BYTES:
            self._backdrops.popitem(last=False)
        return backdrop

    def _arrange(self, objects: list[list[Any]], hand: Any) -> None:
        """Only their nodes are moved: Bullet need not know where they are."""
        earlier: dict[str, int] = {}
        shown = set()
        for asset, position, (x, y, z, w), support in objects:
            earlier[asset] = earlier.get(asset, -1) + 1
            key = asset, earlier[asset]
            shown.add(key)
            node, lift = self._bodies.get(key) or self._add_body(key)
            if support == "held":
                node.transformation = hand
                continue
            # The hand's matrix leaves a scale that is a hair off.
            node.scaling = _UNSCALED
            node.rotation = mn.Quaternion(mn.Vector3(x, y, z), w).normalized()
            node.translation = mn.Vector3(*position)
            if support == "standing":
                node.translation += lift
        for key in self._shown - shown:
            self._bodies[key].node.translation = _OUT_OF_SIGHT
        self._shown = shown

    def _add_body(self, key: tuple[str, int]) -> _Body:
        templates = self._sim.get_object_template_manager()
        if not (handles := templates.get_template_handles(f"/{key[0]}.object_config.json")):
            raise LookupError(f"the assets have no object {key[0]}")
        added = self._sim.get_rigid_object_manager().add_object_by_template_handle(handles[0])
        added.collidable = False
        node = added.root_scene_node
        self._bodies[key] = _Body(node, mn.Vector3(0, -node.cumulative_bb.min.y, 0))
        return self._bodies[key]

    def _pose(self, x: float, y: float, z: float, yaw: float, joints: list[float]) -> None:
        robot = self._sim.articulated_agent
        robot.base_pos = mn.Vector3(x, y, z)
        robot.base_rot = yaw
        for index, value in enumerate(joints):
            marker = self._sim.get_marker(self._markers[index]["id"])
            marker.set_targ_js(value)
            marker.update()
        self._sim.maybe_update_articulated_agent()

    def _viewpoint(self) -> _Viewpoint:
        agent = self._sim.get_agent(0).scene_node
        head = self._sim._sensors[_CAMERA]._sensor_object.node
        return _Viewpoint(agent.rotation, agent.translation, head.transformation)

    def _whole_image(self, size: int) -> Any:
        camera = self._camera(self._viewpoint(), size, habitat_sim.SensorType.COLOR)
        camera.draw_observation()
        return camera.get_observation()

    def _layer(self, viewpoint: _Viewpoint, size: int, what: Any) -> _Layer:
        camera = self._camera(viewpoint, size, habitat_sim.SensorType.DEPTH)._sensor_object
        colours, depths = np.empty((2, size, size), np.uint32)
        with camera.render_target as target:
            self._sim.renderer.draw(camera.render_camera, self._sim.get_active_scene_graph(), what)
            target.read_frame_rgba(mn.MutableImageView2D(mn.PixelFormat.RGBA8_UNORM, (size, size), colours))
            target.read_frame_depth(mn.MutableImageView2D(mn.PixelFormat.R32F, (size, size), depths))
        # Positive floats sort as their bits do. An empty pixel has 0, which wraps to the farthest.
        depths -= 1
        return _Layer(colours, depths)

    def _camera(self, viewpoint: _Viewpoint, size: int, kind: Any) -> Any:
        """A copy of the head camera, since its size is fixed when the simulator starts."""
        sensors = self._sim._sensors
        name = f"copy_{kind.name}_{size}"
        if name not in sensors:
            head = sensors[_CAMERA]._spec
            specification = type(head)()
            for field in ("sensor_subtype", "hfov", "near", "far", "clear_color"):
                setattr(specification, field, copy.copy(getattr(head, field)))
            specification.uuid = name
            specification.sensor_type = kind
            specification.resolution = [size, size]
            self._sim.add_sensor(specification)
            added = sensors[name]._sensor_object
            # With this flag a depth camera has colours too.
            self._sim.renderer.bind_render_target(added, habitat_sim.gfx.Renderer.Flags.VISUALIZE_TEXTURE)
            added.node.set_parent(self._sim.get_active_scene_graph().get_root_node().create_child())
        node = sensors[name]._sensor_object.node
        node.parent.rotation = viewpoint.agent_rotation
        node.parent.translation = viewpoint.agent_translation
        node.transformation = viewpoint.head
        return sensors[name]

    def _receptacle(self, name: str) -> tuple[Any, Any]:
        """Its bounds, and their frame. Of two pieces that have it, the one whose handle sorts last counts."""
        # v0.3.0 maps bare names to boxes in the world; v0.3.4 maps `handle|name` to receptacles.
        if not (keys := [key for key in self._sim.receptacles if key.rpartition("|")[2] == name]):
            raise LookupError(f"the scene has no receptacle {name}")
        found = self._sim.receptacles[max(keys)]
        if isinstance(found, mn.Range3D):
            return found, mn.Matrix4.identity_init()
        return found.bounds, found.get_global_transform(self._sim)

    def _solid_near(self, x: float, y: float, z: float) -> float:
        """The height of whatever lies just above or below a point, or else the point's own."""
        down = habitat_sim.geo.Ray(mn.Vector3(x, y + _NEAR, z), mn.Vector3(0, -1, 0))
        hits = self._sim.cast_ray(down, 2 * _NEAR).hits
        return next((float(hit.point.y) for hit in hits if abs(hit.point.y - y) < _NEAR), y)

    def _standing(self, centre: Any, has_door: bool) -> Any:
        """The free point nearest to `centre`. At a stand-in's door it is a step back, to let that open."""
        if not self._stand_ins:
            return self._sim.safe_snap_point(centre)
        on_the_floor = np.array([1, 0, 1])
        point = np.array(self._sim.safe_snap_point(centre * on_the_floor))
        if not has_door:
            return point
        away = (point - centre) * on_the_floor
        return self._sim.safe_snap_point(point + _DOOR_SWEEP * away / max(np.linalg.norm(away), 1e-6))


def _extent(furniture: Any) -> list[Any]:
    """The least and the greatest corner of a jointed piece, over all of its links."""
    nodes = (furniture.get_link_scene_node(link) for link in range(-1, furniture.num_links))
    boxes = [habitat_sim.geo.get_transformed_bb(node.cumulative_bb, node.transformation) for node in nodes]
    return [np.min([box.min for box in boxes], axis=0), np.max([box.max for box in boxes], axis=0)]


def _upright_box(bounds: Any, transform: Any) -> list[float]:
    """(x, z, yaw, half depth, half width, bottom, top) of a box that turns with its furniture."""
    x, y, z = transform.transform_point(bounds.center())
    axes = np.array(transform.rotation_scaling()).T * np.abs(np.array(bounds.size()))[:, None] / 2
    upright = int(np.argmax(np.abs(axes[:, 1]) / np.linalg.norm(axes, axis=1)))
    depth, width = np.delete(axes, upright, axis=0)
    height = abs(axes[upright, 1])
    halves = np.linalg.norm([depth, width], axis=1)
    return [x, z, math.atan2(-depth[2], depth[0]), *halves, y - height, y + height]
