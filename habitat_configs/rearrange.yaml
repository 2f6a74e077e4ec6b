# @package _global_
# The simulator of `world=habitat`. To change it, copy this file and pass habitat.config=FILE.
# `data/` stands for the folder habitat.data. The scene, the GPU and the size of frames are set by the run.
defaults:
  - /habitat: habitat_config_base
  - /habitat/simulator: rearrange_sim
  - /habitat/simulator/agents@habitat.simulator.agents.main_agent: fetch_suction
  - /habitat/simulator/sim_sensors@habitat.simulator.agents.main_agent.sim_sensors.head_rgb_sensor: head_rgb_sensor
  - _self_

habitat:
  simulator:
    scene_dataset: data/replica_cad/replicaCAD.scene_dataset_config.json
    additional_object_paths:
      - data/objects/ycb/configs
      - data/replica_cad/configs/objects
    kinematic_mode: true
    step_physics: false
    concur_render: false
    default_agent_navmesh: false
    should_setup_semantic_ids: false
    agents:
      main_agent:
        articulated_agent_urdf: data/robots/hab_fetch/robots/hab_suction.urdf
        ik_arm_urdf: null
        joint_start_noise: 0.0
        sim_sensors:
          head_rgb_sensor:
            hfov: 90
