"""Workers on a Ray cluster.

    supervisor -- template -- gateway (the Ray driver: a proxy thread for each worker) == actors

To the supervisor a proxy is a worker like any other. Only the gateway and the actors import Ray.
"""
