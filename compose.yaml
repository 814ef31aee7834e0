# Redis with the module, and Postgres, for development. Both listen on loopback alone.
services:
  redis:
    build: .
    ports: ["127.0.0.1:6379:6379"]
    environment:
      DATABASE_URL: postgres://agemem:agemem@postgres/agemem
      REDIS_URL: redis://localhost
  postgres:
    image: postgres:17
    ports: ["127.0.0.1:5432:5432"]
    environment:
      POSTGRES_USER: agemem
      POSTGRES_PASSWORD: agemem
    volumes: ["postgres:/var/lib/postgresql/data"]
volumes:
  postgres:
