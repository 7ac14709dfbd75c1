"""Objects dropped in random poses, drawn by PyBullet without a display or a GPU."""

import numpy as np
import pybullet as pb
import pybullet_data

# label: the model that comes with PyBullet, and a scale that makes it about 15 cm long
MODELS = {
    "duck": ("duck_vhacd.urdf", 1.7),
    "cube": ("cube_small.urdf", 2.0),
    "brick": ("lego/lego.urdf", 4.0),
    "mug": ("objects/mug.urdf", 1.3),
    "ball": ("sphere_small.urdf", 2.0),
}
FIELD_OF_VIEW = 45  # degrees, from top to bottom


class Shapes:
    def __init__(self, seed, resolution=(320, 240), n_objects=(3, 7)):
        self.random = np.random.default_rng(seed)
        self.resolution, self.n_objects = resolution, n_objects

    def connect(self, load=True):
        pb.connect(pb.DIRECT)
        pb.setAdditionalSearchPath(pybullet_data.getDataPath())

    def disconnect(self):
        pb.disconnect()

    def make_new_scene(self):
        pb.resetSimulation()
        pb.setGravity(0, 0, -9.8)
        pb.loadURDF("plane.urdf", globalScaling=0.25)  # body 0, which the mask counts as background
        labels = dict(self.drop(level) for level in range(self.random.integers(*self.n_objects, endpoint=True)))
        for _ in range(240):  # a second
            pb.stepSimulation()
        objects = [{"label": label, "id_in_segm": body, "TWO": pose_of(body)} for body, label in labels.items()]
        return {"camera": self.photograph(), "objects": objects}

    def drop(self, level):
        label = str(self.random.choice(list(MODELS)))
        model, scale = MODELS[label]
        position = [*self.random.uniform(-0.17, 0.17, 2), 0.15 + 0.1 * level]
        turn = self.random.normal(size=4)
        body = pb.loadURDF(model, position, turn / np.linalg.norm(turn), globalScaling=scale)
        pb.changeDynamics(body, -1, rollingFriction=0.002, spinningFriction=0.002)
        if label != "duck":
            pb.changeVisualShape(body, -1, rgbaColor=[*self.random.uniform(0.15, 1, 3), 1])
        return body, label

    def photograph(self):
        width, height = self.resolution
        distance, yaw, pitch = self.random.uniform([0.7, 0, -70], [0.95, 360, -30])
        view = pb.computeViewMatrixFromYawPitchRoll([0, 0, 0.03], distance, yaw, pitch, 0, 2)
        projection = pb.computeProjectionMatrixFOV(FIELD_OF_VIEW, width / height, 0.05, 10)
        light = [*self.random.uniform(-1, 1, 2), 2]
        image = pb.getCameraImage(width, height, view, projection, lightDirection=light, renderer=pb.ER_TINY_RENDERER)
        focal = height / 2 / np.tan(np.radians(FIELD_OF_VIEW / 2))
        return {
            "rgb": np.reshape(image[2], (height, width, 4))[..., :3].astype(np.uint8),
            "mask": np.reshape(image[4], (height, width)).clip(0).astype(np.uint8),
            "K": np.array([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]]),
            # Camera to world, with x to the right, y down and z ahead. OpenGL has y up and z behind.
            "TWC": np.linalg.inv(np.reshape(view, (4, 4)).T) @ np.diag([1, -1, -1, 1]),
        }


def pose_of(body):
    """From the object's centre of mass to the world."""
    position, turn = pb.getBasePositionAndOrientation(body)
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = np.reshape(pb.getMatrixFromQuaternion(turn), (3, 3)), position
    return pose
