# Copies ranksnap's code and tools to the guest's disk where they have changed, and names those.
set -eu
for part in code tools; do
    if ! cmp -s "/lab/$part.version" "/opt/ranksnap/$part.version"; then
        rm -rf "/opt/ranksnap/$part"
        tar -xf "/lab/$part.tar" -C /opt/ranksnap
        echo "$part"
    fi
done
