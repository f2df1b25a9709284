"""gunicorn reads this from the folder that it is started in."""

bind = "127.0.0.1:8000"
workers = 4
worker_class = "uvicorn_worker.UvicornWorker"
preload_app = True
control_socket_disable = True  # It would be one path for every gunicorn of this user.
